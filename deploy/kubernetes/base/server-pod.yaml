# A patch for both prefill and decode.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: server
spec:
  template:
    metadata:
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8000"}
    spec:
      automountServiceAccountToken: false
      # The pause, then kvferry's drain, then vLLM's own.
      terminationGracePeriodSeconds: 150
      containers:
        - name: vllm
          image: vllm-kvferry
          command: [vllm, serve]
          args:
            - Qwen/Qwen2.5-7B-Instruct
            - --port=8000
            - --shutdown-timeout=60
            - --kv-transfer-config=$(KV_TRANSFER_CONFIG)
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: KV_TRANSFER_CONFIG
              valueFrom:
                configMapKeyRef: {name: kvferry, key: config.json}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 1}
          # The other probes wait for this one, which allows half an hour to load the model.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 180
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
          readinessProbe:
            exec:
              command: [kvferry, status, "127.0.0.1:5600", --config, /etc/kvferry/config.json, --ready]
            timeoutSeconds: 10
          volumeMounts:
            - {name: config, mountPath: /etc/kvferry, readOnly: true}
            # A whole volume: with `subPath`, a rotated secret would never arrive.
            - {name: secret, mountPath: /run/secrets/kvferry, readOnly: true}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: config
          configMap: {name: kvferry}
        - name: secret
          secret: {secretName: kvferry}
        - name: shm
          emptyDir: {medium: Memory}
