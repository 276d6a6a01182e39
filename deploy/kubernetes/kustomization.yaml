# See docs/deployment.md. The Secret named evex is made apart from these files.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: evex
resources:
  - evex.yaml
  - openhands.yaml
  - network.yaml
images:
  - name: evex
    newName: registry.example/evex
    newTag: 0.1.0
  - name: openhands
    newName: registry.example/openhands/agent-server
    newTag: 1.58.2-python
