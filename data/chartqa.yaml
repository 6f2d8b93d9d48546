# ChartQA. Copies differ in the column that tells people's questions from generated ones.
metric: relaxed
suffix: Answer the question using a single word or phrase.
by: [type, human_or_machine]
