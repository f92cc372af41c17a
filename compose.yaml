# docker compose up: exports the starter model once, then serves it on this machine's loopback.

services:
  export:
    build: { context: ., target: export }
    entrypoint: [ovserve, pull]
    command: [--source_model, HuggingFaceTB/SmolLM2-360M-Instruct]
    environment: [HF_TOKEN]
    volumes: ["models:/models"]

  ovserve:
    build: { context: ., target: server }
    command: [--model_path, /models/HuggingFaceTB/SmolLM2-360M-Instruct, --model_name, llm]
    depends_on:
      export: { condition: service_completed_successfully }
    environment: [API_KEY]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:9000:9000"]
    volumes: ["models:/models"]
    stop_grace_period: 30s
    restart: unless-stopped

volumes:
  models:
