"""This machine's GPU: diagnosing it, compiling for it and timing it."""

# What is timed unless the user says.
LLAMA_8B = "6144x4096,4096x4096,28672x4096,4096x14336"
TOKENS = "1,16,32,64,128,256,512,2048,8192"
