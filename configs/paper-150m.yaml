# The DiLoCo paper's 150M model and settings on C4. docs/data.md lists what differs.
name: paper-150m
rounds: 176
model:
  config:
    model_type: llama
    num_hidden_layers: 12
    hidden_size: 896
    num_attention_heads: 16
    head_dim: 64
    intermediate_size: 2400
    max_position_embeddings: 1024
    tie_word_embeddings: true
tokenizer: google-t5/t5-small
data:
  source: hub
  dataset: allenai/c4
  subset: en
  seq_len: 1024
inner:
  steps: 500
  batch_size: 512
  lr: 4.0e-4
  weight_decay: 0.1
  warmup_steps: 1000
outer:
  lr: 0.7
  momentum: 0.9
  codec: fp32
swarm:
  grace_seconds: 60
  timeout_seconds: 120
