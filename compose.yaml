services:
  gradwire:
    build:
      context: .
      target: cpu
    ports:
      - "127.0.0.1:8000:8000"
    environment:
      GRADWIRE_API_KEY: ${GRADWIRE_API_KEY:?set GRADWIRE_API_KEY to a key of your choice}
    volumes:
      - data:/data
    read_only: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    restart: unless-stopped
    stop_grace_period: 70s

volumes:
  data:
