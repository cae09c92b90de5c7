apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [serve.yaml, train.yaml]
images:
  - name: gradwire
    newName: registry.example.com/gradwire # Where you pushed the image.
    newTag: 0.1.0
