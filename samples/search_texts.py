"""A script with a real fault: GenAI pools by the first token, and this model was trained for the mean.

ovdebug capture case samples/search_texts.py
ovdebug diagnose case --call 1 --reference sentence-transformers/all-MiniLM-L6-v2
"""

import numpy as np
import openvino_genai as genai

import ovdebug as od

query, texts = "Why is the sky blue?", ["Cats sleep a lot.", "The air scatters blue light more than red light."]

embedder = genai.TextEmbeddingPipeline(od.export("sentence-transformers/all-MiniLM-L6-v2"), "CPU")
print("cosines:", np.dot(embedder.embed_documents(texts), embedder.embed_query(query)))

ranker = genai.TextRerankPipeline(od.export("cross-encoder/ms-marco-MiniLM-L6-v2"), "CPU")
print("ranks:", ranker.rerank(query, texts))
