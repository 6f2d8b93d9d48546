# TextVQA. OCR tokens are in the prompt only if the question file has them in its questions.
metric: vqa
suffix: Answer the question using a single word or phrase.
submission: evalai
