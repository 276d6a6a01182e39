# EVEX beside OpenHands. See docs/deployment.md.
services:
  evex:
    build: ..
    init: true
    restart: unless-stopped
    stop_grace_period: 30s
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    mem_limit: 1g
    tmpfs: [/tmp]
    environment:
      EVEX_MESSAGING_SECRET: ${EVEX_MESSAGING_SECRET:?run deploy/make-secrets}
      EVEX_MESSAGING_PREVIOUS_SECRETS: ${EVEX_MESSAGING_PREVIOUS_SECRETS:-}
      EVEX_HOST_TOKEN: ${EVEX_HOST_TOKEN:?run deploy/make-secrets}
      EVEX_SERVER__URL: http://evex:3101
      EVEX_SERVER__ADMIN_PORT: "3102"
      OPENHANDS_URL: http://openhands:8000
      OPENHANDS_API_KEY: ${OPENHANDS_API_KEY:?run deploy/make-secrets}
    ports: ["127.0.0.1:3102:3102"]
    volumes: ["workspace:/home/openhands/workspace"]

  openhands:
    image: ${OPENHANDS_REGISTRY:?set it to the host of the GitHub container registry, or of your mirror}/openhands/agent-server:1.58.2-python
    # A new volume takes its owner from the first image that mounts it, and only ours has this folder.
    depends_on: [evex]
    restart: unless-stopped
    environment:
      OH_SESSION_API_KEYS_0: ${OPENHANDS_API_KEY:?run deploy/make-secrets}
      OH_SECRET_KEY: ${OH_SECRET_KEY:?run deploy/make-secrets}
      OH_PERSISTENCE_DIR: /workspace/settings
      OH_LEASE_TTL_SECONDS: "0"
      OH_ENABLE_VSCODE: "0"
      GIT_AUTHOR_NAME: EVEX Child
      GIT_AUTHOR_EMAIL: child@localhost
      GIT_COMMITTER_NAME: EVEX Child
      GIT_COMMITTER_EMAIL: child@localhost
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["workspace:/home/openhands/workspace", "conversations:/workspace"]

volumes:
  workspace:
  conversations:
