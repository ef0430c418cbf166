"""A GGUF file's add_bos_token is ignored. Usage: FILE.gguf, which has that set"""

import sys

import openvino_genai as genai

tokenizer = genai.Tokenizer(sys.argv[1])
got, wanted = int(tokenizer.encode("Hi").input_ids.data[0, 0]), tokenizer.get_bos_token_id()
print(f"got:    {got!a}\nwanted: {wanted!a}")
sys.exit(got != wanted)
