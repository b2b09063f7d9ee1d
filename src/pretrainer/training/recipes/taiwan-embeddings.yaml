# Teaching SmolLM2 Traditional Chinese on a CPU, step 1 of 4: only the new tokens' rows learn.
# It follows `pretrainer tokenizer extend`, and docs/guides/new-language.md has the whole recipe.
out: runs/taiwan-embeddings
model: {path: runs/taiwan-extended, trainable: new_embeddings}
data: {train: data/zh-tw/train.txt, seq_len: 256}
optim: {lr: 3.0e-4}
train: {tokens: 8k, batch_size: 2}
validation: {every: null}
