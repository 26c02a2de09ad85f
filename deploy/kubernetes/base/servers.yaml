# What differs between prefill and decode. server-pod.yaml adds what they share.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: prefill
spec:
  replicas: 2
  selector:
    matchLabels: {app: prefill}
  template:
    metadata:
      labels: {app: prefill}
    spec:
      containers:
        - name: vllm
          lifecycle:
            preStop:
              exec:
                # The router has dropped this pod. In the pause, its last prompts get their tickets.
                command:
                  - sh
                  - -c
                  - sleep 10; kvferry drain 127.0.0.1:5600 --config /etc/kvferry/config.json --timeout 60s
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: decode
spec:
  replicas: 2
  selector:
    matchLabels: {app: decode}
  template:
    metadata:
      labels: {app: decode}
    spec:
      containers:
        - name: vllm
          lifecycle:
            # Requests that the router gave this pod are still at a prefill.
            preStop:
              sleep: {seconds: 10}
