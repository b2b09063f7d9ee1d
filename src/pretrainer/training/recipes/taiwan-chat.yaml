# Step 4 of 4: tuning on replies, in the model's own template. Adapters leave the rest in place.
out: runs/taiwan-chat
objective: {name: sft, packing: true}
model: {path: runs/taiwan-context, lora: {rank: 16}}
data: {train: data/tasks/chat/train.jsonl, seq_len: 1024}
optim: {lr: 3.0e-4}
train: {tokens: 24k, batch_size: 1}
validation: {every: null}
