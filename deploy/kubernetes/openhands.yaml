apiVersion: apps/v1
kind: Deployment
metadata:
  name: openhands
spec:
  replicas: 1
  strategy: {type: Recreate} # leases are off, so two servers must never share the conversations
  selector:
    matchLabels: {app: openhands}
  template:
    metadata:
      labels: {app: openhands}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: openhands
          image: openhands
          ports:
            - {name: api, containerPort: 8000}
          env:
            - name: OH_SESSION_API_KEYS_0
              valueFrom:
                secretKeyRef: {name: evex, key: OPENHANDS_API_KEY}
            - name: OH_SECRET_KEY
              valueFrom:
                secretKeyRef: {name: evex, key: OH_SECRET_KEY}
            - {name: OH_PERSISTENCE_DIR, value: /workspace/settings}
            - {name: OH_LEASE_TTL_SECONDS, value: "0"}
            - {name: OH_ENABLE_VSCODE, value: "0"}
            - {name: GIT_AUTHOR_NAME, value: EVEX Child}
            - {name: GIT_AUTHOR_EMAIL, value: child@localhost}
            - {name: GIT_COMMITTER_NAME, value: EVEX Child}
            - {name: GIT_COMMITTER_EMAIL, value: child@localhost}
          startupProbe:
            httpGet: {path: /ready, port: api}
            periodSeconds: 5
            failureThreshold: 60
          resources:
            requests: {cpu: "1", memory: 2Gi}
            limits: {memory: 8Gi}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: workspace, mountPath: /home/openhands/workspace}
            - {name: conversations, mountPath: /workspace}
      volumes:
        - name: workspace
          persistentVolumeClaim: {claimName: workspace}
        - name: conversations
          persistentVolumeClaim: {claimName: conversations}
---
apiVersion: v1
kind: Service
metadata:
  name: openhands
spec:
  selector: {app: openhands}
  ports:
    - {name: api, port: 8000, targetPort: api}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: conversations
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 20Gi}
