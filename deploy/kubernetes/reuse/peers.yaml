# Its name resolves to every prefill that is ready.
apiVersion: v1
kind: Service
metadata:
  name: prefill-peers
spec:
  clusterIP: None
  selector: {app: prefill}
  ports:
    - {name: kvferry, port: 5600}
