# OLMoE's shape and optimizer (Muennighoff et al., 2024) on 8 GPUs of 80 GB: 6.9B parameters, of
# which a token uses 1.3B. Add data.train. A layer's experts fit on one GPU, so FSDP alone is
# enough; parallel.expert=8 saves memory.
out: runs/olmoe-1b-7b
data: {seq_len: 4096}
tokenizer: {vocab_size: 50304}
model:
  family: olmoe
  layers: 16
  width: 2048
  heads: 16
  experts: 64
  active_experts: 8
  expert_width: 1024
  norm_eps: 1.0e-5
optim: {name: adamw, lr: 4.0e-4, schedule: cosine, warmup: 0.06, lr_floor: 0.1}
train: {tokens: 130B, batch_size: 1024, device: cuda}
parallel: {processes: 8, shard: true}
