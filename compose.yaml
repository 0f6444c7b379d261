services:
  llmhelper:
    build: .
    init: true
    restart: unless-stopped
    # Add a key before you open this to other hosts: docker compose run --rm llmhelper keys add NAME
    ports:
      - 127.0.0.1:8080:8080
    volumes:
      - ./examples/container:/config:ro
      - data:/data
    # A stop waits 30 s for running requests, and then writes the conversations to the volume.
    stop_grace_period: 5m

volumes:
  data:
