# ScienceQA. The figure usually quoted for vision-language models is that of has_image = true.
metric: choice
suffix: Answer with the option's letter from the given choices directly.
by: [has_image, subject]
