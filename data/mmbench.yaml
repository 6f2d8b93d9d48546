# MMBench. Each row counts by itself; the leaderboard's circular score comes from its server.
metric: choice
suffix: Answer with the option's letter from the given choices directly.
by: [l2-category]
submission: mmbench
