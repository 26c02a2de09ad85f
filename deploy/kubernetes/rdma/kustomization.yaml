# KV over InfiniBand or RoCE. The image also needs libibverbs and its card's provider.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: kvferry
resources: [../base]
configMapGenerator:
  - name: kvferry
    behavior: replace
    files: [config.json]
patches:
  - target: {kind: Deployment, name: prefill|decode}
    patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata:
        name: server
      spec:
        template:
          spec:
            containers:
              - name: vllm
                resources:
                  # Brings /dev/infiniband. Use the name that your RDMA device plugin advertises.
                  limits: {rdma/hca: 1}
                securityContext:
                  # The whole cache is pinned.
                  capabilities: {add: [IPC_LOCK]}
