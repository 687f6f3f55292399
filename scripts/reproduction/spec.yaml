# The run that every experiment varies. GPT-2's layers take the least time at this size.
name: reproduction
model:
  config:
    model_type: gpt2
    n_embd: 64
    n_layer: 2
    n_head: 2
    n_inner: 256
    n_positions: 32
    activation_function: relu
    attn_pdrop: 0.0
    embd_pdrop: 0.0
    resid_pdrop: 0.0
data:
  seq_len: 32
inner:
  batch_size: 4
  lr: 3.0e-3
  warmup_steps: 100
outer:
  overlap: false  # so that a trial repeats exactly
swarm:
  # All peers share two cores, so none is left out for being slow.
  grace_seconds: 600
  timeout_seconds: 600
