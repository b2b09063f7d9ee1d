"""The files of downstream tasks, as items: texts to tokenize, and facts about them."""
