"""What a checkpoint holds. The tool, vLLM and transformers all ask here.

files.py      a folder's text and JSON; `shards` says which files hold its weights
headers.py    each tensor's name, type and shape
index.py      which tensors form which layer, and what is left over
layer.py      one quantized layer: its tensors' names, their checks and their values
experts.py    every way to store experts
policy.py     what to quantize, and the reason for each layer that is spared
names.py      what else a name tells
formats.py    what a config says: `native`, `modelopt` or `compressed_tensors`, on `base`
"""
