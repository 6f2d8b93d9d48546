# DocVQA.
metric: anls
suffix: Answer the question using a single word or phrase.
max_new_tokens: 64
by: [question_types]
submission: rrc
