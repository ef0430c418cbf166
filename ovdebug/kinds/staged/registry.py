"""The kinds, by the name of GenAI's class.

- Following a pipeline needs OpenVINO 2026.2 or later beside ovdebug. Your own may be older: give it with `--release`.
  Before 2026.2, its own stages are `not checked`, and are judged by its result against the installed release's.
- The vision encoder is paired with the original model's for LLaVA, Gemma 3 and Qwen-VL; only LLaVA and Qwen2-VL were
  run, as tiny random models. Another's is compared with itself in f32, and the verdict says so.
- A call that gives a VLM a video needs an export as the reference, or none. In a chat, or with `videos_metadata`, it is
  not replayed.
- The original model is run for Stable Diffusion, latent consistency models and LTX-Video, and for rerankers that
  classify. SDXL, SD3, Flux and rerankers that generate need an export as the reference; against their original model
  they are `incomplete`.
- Rounding adds up over a picture's steps. So against the reference, each step is held to a limit, and the picture only
  to being alike. Against the CPU, a picture that is only alike in 16 bits runs again in f32.
- Your reply is judged with its own settings. The stages are checked on a greedy one that is as long, without stop
  strings and Whisper's `initial_prompt`, hotwords and word timestamps; the verdict names them. With an adapter, it is
  `incomplete`.
- A case cannot hold a script's own scheduler or generator, so it is `incomplete`.
- GenAI has no pipeline for some architectures, such as SmolVLM's. Capture a script that runs one with optimum-intel:
  each IR is then judged as a plain one.
- SpeechT5 and Qwen3-Omni were run only as tiny random models, on the CPU. A call that gives an `OmniPipeline` a sound
  or a video is not replayed, and neither is one that was built from a `VLMPipeline` and a `Talker`. Streamers of speech
  are left out.
- `Text2SpeechPipeline` with Kokoro, and the two wrappers with other models, are captured but not replayed. Each of
  their IRs can be diagnosed alone.

SpeechT5 keeps its dropout at inference, and OpenVINO draws it anew in each build. So `diagnose` and `check` run a copy
of the decoder with a fixed dropout, and give the original model the same. The script's own sound is held only to the
length and the spectrum of its replay. `run` keeps the random dropout.

An export does not say which vocoder it has. To compare that too, save it in a folder `vocoder` within the original
model's. Otherwise it is compared with itself in f32, and the verdict says so.

Qwen3-Omni samples its speech. Its text is judged as a `VLMPipeline`'s, and its sound is searched for silence and NaN.
Each model that speaks is compared on the inputs that GenAI gives it, the code predictor only on the CPU in f32. How
GenAI makes those inputs and draws its codes is not checked. Following it holds two copies of the language model in
memory.
"""

from ovdebug.kinds.embedding import Embedding, Rerank
from ovdebug.kinds.image import Image
from ovdebug.kinds.image_to_image import ImageToImage, Inpainting
from ovdebug.kinds.omni import Omni
from ovdebug.kinds.speaking import Speaking
from ovdebug.kinds.speech import Speech
from ovdebug.kinds.staged.kind import StagedKind
from ovdebug.kinds.video import Video
from ovdebug.kinds.vision_language.kind import VisionLanguage

STAGED_KINDS: dict[str, StagedKind] = {
    kind.pipeline: kind
    for kind in (
        *(VisionLanguage(), Omni(), Speech(), Speaking(), Embedding(), Rerank()),
        *(Image(), ImageToImage(), Inpainting(), Video()),
    )
}
