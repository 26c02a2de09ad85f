# Prefill, decode and a router, with KV over TCP. docs/fleet.md walks through it.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvferry
resources:
  - servers.yaml
  - router.yaml
  - network-policy.yaml
patches:
  - path: server-pod.yaml
    target: {kind: Deployment, name: prefill|decode}
configMapGenerator:
  - name: kvferry
    files: [config.json]
images:
  # Your own, with vLLM, vllm-router and kvferry.
  - {name: vllm-kvferry, newName: registry.example.com/vllm-kvferry, newTag: 0.1.0}
