generatorName: java
library: native
additionalProperties:
  groupId: gradwire
  artifactId: gradwire-client
  invokerPackage: gradwire.client
  apiPackage: gradwire.client.api
  modelPackage: gradwire.client.model
  hideGenerationTimestamp: true
  openApiNullable: false
  supportUrlQuery: false
  useJakartaEe: true
  containerDefaultToNull: true  # An empty list is not the same request as no list.
# Jackson reads "NaN" and "Infinity" as doubles, and writes them so.
schemaMappings:
  Scalar: Double
