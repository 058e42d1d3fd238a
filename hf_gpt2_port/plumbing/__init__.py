"""What knows nothing of GPT-2: staging, locks, progress, threads, memory and limits."""
