import createClient from "openapi-fetch";
import type { paths } from "./schema.js";

export type * from "./schema.js";

export function connect(baseUrl: string, apiKey?: string) {
  const headers = apiKey ? { Authorization: `Bearer ${apiKey}` } : {};
  return createClient<paths>({ baseUrl, headers });
}
