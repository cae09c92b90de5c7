generatorName: go
gitHost: example.com
gitUserId: gradwire
gitRepoId: client
additionalProperties:
  packageName: gradwire
  enumClassPrefix: true
globalProperties:
  apiTests: false
