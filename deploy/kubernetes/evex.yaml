apiVersion: apps/v1
kind: Deployment
metadata:
  name: evex
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  selector:
    matchLabels: {app: evex}
  template:
    metadata:
      labels: {app: evex}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      shareProcessNamespace: true # the pause process reaps what git leaves behind
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app: evex}
      containers:
        - name: evex
          image: evex
          ports:
            - {name: agents, containerPort: 3101}
            - {name: admin, containerPort: 3102}
          env:
            - {name: EVEX_SECRETS_DIR, value: /run/secrets/evex}
            - {name: EVEX_SERVER__URL, value: "http://evex:3101"}
            - {name: EVEX_SERVER__ADMIN_PORT, value: "3102"}
            - {name: EVEX_SERVER__ALLOWED_HOSTS, value: '["evex.evex", "evex.evex.svc", "evex.evex.svc.cluster.local"]'}
            - {name: OPENHANDS_URL, value: "http://openhands:8000"}
          startupProbe:
            httpGet: {path: /healthz, port: agents}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: agents}
            timeoutSeconds: 5
          readinessProbe:
            httpGet: {path: /readyz, port: agents}
            timeoutSeconds: 5
            failureThreshold: 6 # a busy OpenHands must not cut its Children off from both replicas
          lifecycle:
            preStop: # serve until the Service has stopped sending requests here
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {cpu: "2", memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: workspace, mountPath: /home/openhands/workspace}
            - {name: secrets, mountPath: /run/secrets/evex, readOnly: true}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: workspace
          persistentVolumeClaim: {claimName: workspace}
        - name: secrets
          secret: {secretName: evex, defaultMode: 288} # 0440
        - name: tmp
          emptyDir: {sizeLimit: 1Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: evex
spec:
  selector: {app: evex}
  ports:
    - {name: agents, port: 3101, targetPort: agents}
    - {name: admin, port: 3102, targetPort: admin}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: evex
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {app: evex}
---
# Its storage class must honour flock between nodes.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: workspace
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 50Gi}
