# A 70M model on FineWeb-Edu, for gaming PCs on home links. Each peer gives what it manages in 15 minutes.
name: community
rounds: 400
model:
  config:
    model_type: llama
    num_hidden_layers: 12
    hidden_size: 576
    num_attention_heads: 9
    num_key_value_heads: 3
    intermediate_size: 1536
    max_position_embeddings: 1024
    tie_word_embeddings: true
tokenizer: HuggingFaceTB/SmolLM2-135M
data:
  source: hub
  dataset: HuggingFaceFW/fineweb-edu
  subset: sample-100BT
  seq_len: 1024
inner:
  round_seconds: 900
  steps: 500  # only scales the warm-up: it lasts one round
  batch_size: 32
  optimizer: muon
  lr: 1.0e-3
  weight_decay: 0.1
  warmup_steps: 500
outer:
  lr: auto
  momentum: auto
  codec: int4
swarm:
  access: public  # Anyone may join and take the model. Remove this line for a run on your own text.
  grace_seconds: 10
  timeout_seconds: 60
