// A user's program on the generated TypeScript client. It prints what it saw, as JSON.
import { connect, type Tensor } from "./index.js";

declare const process: { argv: string[] };
const [url, key, table] = process.argv.slice(2);
const client = connect(url, key);
const x: Tensor = { shape: [3], data: [4, 0.25, "NaN"] };
const params = { path: { name: "typescript" } };

const roots = await client.POST("/v1/compute", {
  body: { program: "sqrt(x)", inputs: { x }, wrt: ["x"] },
});
const { error } = await client.POST("/v1/compute", { body: { program: "sqrt(y)", inputs: { x } } });
await client.PUT("/v1/datasets/{name}", { params, body: table, bodySerializer: (text) => text });
await client.PUT("/v1/models/{name}/table", {
  params,
  body: { dataset: "typescript", target: "size" },
});
const trained = await client.POST("/v1/models/{name}/train", {
  params,
  body: { dataset: "typescript", epochs: 50, optimizer: { learning_rate: 0.01 } },
});
const answer = await client.POST("/v1/models/{name}/predict", {
  params,
  body: { records: [{ x: 1 }, { x: 9 }] },
});

console.log(
  JSON.stringify({
    gradient: roots.data?.gradients.x.data,
    error: [error?.status, error?.line],
    version: trained.data && "version" in trained.data && trained.data.version,
    values: answer.data?.predictions?.map((one) => one.value),
  }),
);
