# Label the trusted host's and the operators' pods in this namespace with evex/role.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: evex
spec:
  podSelector:
    matchLabels: {app: evex}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 3101}] # /mcp and /completion-hook
      from:
        - podSelector:
            matchLabels: {app: openhands}
    - ports: [{port: 3102}] # /capabilities, the dashboard and /metrics
      from:
        - podSelector:
            matchLabels: {evex/role: trusted-host}
        - podSelector:
            matchLabels: {evex/role: operator}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: openhands
spec:
  podSelector:
    matchLabels: {app: openhands}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from:
        - podSelector:
            matchLabels: {app: evex}
        - podSelector:
            matchLabels: {evex/role: trusted-host}
        - podSelector:
            matchLabels: {evex/role: operator}
