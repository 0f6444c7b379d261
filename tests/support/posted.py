"""A start script, a llama-swap file and a preset file, written in the shapes that people post."""

from tests.support.models import KINDS

POSTED = {
    "serve.sh": r"""#!/usr/bin/env bash
set -euo pipefail
HERE="$(cd "$(dirname "$0")" && pwd)"
MODEL="${MODEL_FILE:-$HERE/models/hybrid.gguf}"
PER_SLOT=4096 SLOTS=2
export GGML_NO_BACKTRACE=1
SAMPLING=(--temp 0.6   # the model card's
          --jinja)
touch "$HERE/ran"
echo "Starting llama-server -m $MODEL"

exec ./build/bin/llama-server \
    --model "$MODEL" \
    --ctx-size $((PER_SLOT * SLOTS)) --parallel ${SLOTS} \
    --threads $(nproc) --port=8001 \
    "${SAMPLING[@]}" \
    --chat-template-kwargs '{"enable_thinking": false}' \
    -a "my model" "$@" > server.log 2>&1
""",
    "llama-swap.yaml": r"""healthCheckTimeout: 300
logLevel: info
globalTTL: 90
apiKeys: ["${env.TEAM_KEY}"]

macros:
  "server": >
    /opt/llama.cpp/llama-server
    --host 127.0.0.1 --port ${PORT} -ngl 99
  dir: models
  ctx: 2048
  warm: 0.7

models:
  "coder":
    macros: {ctx: 8192}
    cmd: |
      # Two at once; it's enough.
      ${server}
      -m ${dir}/hybrid.gguf \
      -c ${ctx} -np 2
      # --mlock ${unused}
    env:
      - "GGML_NO_BACKTRACE=1"
    ttl: 300
    aliases: [gpt-4o]
    filters:
      stripParams: "temperature, top_p"
      setParams:
        temperature: ${warm}
        max_tokens?: 9
      setParamsByID:
        "${MODEL_ID}:quick":
          chat_template_kwargs: {enable_thinking: false}

  org/small:
    cmd: ${server} -m ${dir}/sliding.gguf -c ${ctx} --alias ${MODEL_ID}
    unlisted: true

  embedder:
    cmd: ${server} -m ${dir}/attention.gguf -c 512 --embeddings --pooling mean
    ttl: 0

  gone:
    cmd: ${server} -m ${dir}/deleted.gguf

  whisper:
    cmd: whisper-server --port ${PORT} -m ggml-base.bin

groups:
  always:
    persistent: true
    swap: false
    exclusive: false
    members: [embedder]
""",
    "presets.ini": """version = 1

; For every model.
[*]
c = 8192
jinja = true
fa = on
no-warmup = 1

[coder]
model = models/hybrid.gguf   ; relative
LLAMA_ARG_N_PARALLEL = 2
cache-type-k = q8_0
temp = 0.6
jinja = false
alias = qwen

[small]
m = ./models/sliding.gguf
ctx-size=2048
load-on-startup = true
stop-timeout = 30
""",
}


def lay_out(folder, model):
    """Write them, beside the files that they name."""
    (folder / "models").mkdir()
    for kind in KINDS:
        (folder / f"models/{kind}.gguf").symlink_to(model(kind))
    for name, text in (POSTED | {"chat.jinja": "{{ messages }}"}).items():
        (folder / name).write_text(text)
    return folder
