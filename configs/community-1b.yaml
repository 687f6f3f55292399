# A 1B model on FineWeb-Edu, for 24 GB cards on home links. Each peer gives what it manages in an hour.
name: community-1b
rounds: 400
model:
  config:
    model_type: llama
    num_hidden_layers: 20
    hidden_size: 2048
    num_attention_heads: 16
    num_key_value_heads: 4
    intermediate_size: 5632
    max_position_embeddings: 1024
    tie_word_embeddings: true
tokenizer: HuggingFaceTB/SmolLM2-135M
data:
  source: hub
  dataset: HuggingFaceFW/fineweb-edu
  subset: sample-100BT
  seq_len: 1024
inner:
  round_seconds: 3600
  steps: 500  # only scales the warm-up: it lasts one round
  batch_size: 64
  optimizer: muon
  lr: 5.0e-4
  weight_decay: 0.1
  warmup_steps: 500
outer:
  lr: auto
  momentum: auto
  codec: int2
swarm:
  access: public  # Anyone may join and take the model. Remove this line for a run on your own text.
  grace_seconds: 60
  timeout_seconds: 300
