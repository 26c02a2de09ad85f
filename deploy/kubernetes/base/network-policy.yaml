# Only the router and Prometheus reach vLLM.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: http
spec:
  podSelector:
    matchExpressions:
      - {key: app, operator: In, values: [prefill, decode]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: router}
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {protocol: TCP, port: 8000}
---
# Only decode reaches prefill's kvferry, on the `ports` of config.json.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: kv
spec:
  podSelector:
    matchLabels: {app: prefill}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: decode}
      ports:
        - {protocol: TCP, port: 5600, endPort: 5631}
