# An Intel Arc card of 12 GB or more. On Linux it needs the oneAPI Base Toolkit.
version: 1
model: hf:unsloth/Qwen3.5-9B-GGUF:Q4_K_M
target: sycl
context: 32k
# In a copy of this profile, name the request bodies that your clients send:
# warmup: [agent.json, colleague.json]
