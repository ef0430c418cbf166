"""Which of GenAI's pipelines an export is for."""

from collections.abc import Iterable, Mapping
from typing import Any

from ovdebug.errors import OvdebugError
from ovdebug.models.exports import DIFFUSION_INDEX, MAIN_IR, Export, read_json

TEXT, VISION_LANGUAGE, SPEECH = "LLMPipeline", "VLMPipeline", "WhisperPipeline"
EMBEDDING, RERANK, IMAGE = "TextEmbeddingPipeline", "TextRerankPipeline", "Text2ImagePipeline"
IMAGE_TO_IMAGE, INPAINTING = "Image2ImagePipeline", "InpaintingPipeline"
# Those that draw, by the number of pictures that they are given.
DRAWING = (IMAGE, IMAGE_TO_IMAGE, INPAINTING)
VIDEO = "Text2VideoPipeline"
DIFFUSING = (*DRAWING, VIDEO)
SPEAKING, OMNI = "Text2SpeechPipeline", "OmniPipeline"
# That class with the only other model that it takes.
KOKORO = f"{SPEAKING} with Kokoro"
# Those that reply to a prompt with pictures.
SEEING = (VISION_LANGUAGE, OMNI)
# These only wrap another, for the models that it takes.
ASR, ANY_EMBEDDING = "ASRPipeline", "EmbeddingPipeline"
# Those whose work has several stages around their IRs.
STAGED = (VISION_LANGUAGE, SPEECH, EMBEDDING, RERANK, *DIFFUSING, SPEAKING, OMNI)
# Each of GenAI's other pipelines, with why its calls are not replayed.
NOT_DIAGNOSED = {
    KOKORO: "ovdebug knows its stages only for SpeechT5",
    ASR: "ovdebug knows its stages only for Whisper",
    ANY_EMBEDDING: "ovdebug knows its stages only for a model that takes no pictures",
}
LANGUAGE_IR, DECODER_IR = "openvino_language_model.xml", "openvino_decoder_model.xml"
EMBEDDINGS_IR, TALKER_IR = "openvino_text_embeddings_model.xml", "openvino_talker_model.xml"
# The properties of the pipelines that embed and rank. The instructions are texts.
EMBEDDING_SETTINGS = (
    "pooling_type",
    "normalize",
    "max_length",
    "pad_to_max_length",
    "padding_side",
    "batch_size",
    "top_n",
)
INSTRUCTIONS = ("query_instruction", "embed_instruction")


def pipeline_of(export: Export, has_documents: bool = False, pictures: int = 0) -> str:
    """What fits no other is taken for text. A language model that is given documents is to rank them."""
    names = [xml.name for xml in export.irs]
    if len(names) > 1:
        if (export.folder / DIFFUSION_INDEX).is_file():
            is_video = "Video" in read_json(export.folder / "vae_decoder/config.json").get("_class_name", "")
            return VIDEO if is_video else DRAWING[min(pictures, len(DRAWING) - 1)]
        if DECODER_IR in names and export.config.get("model_type") == "whisper":
            return SPEECH
        if DECODER_IR in names and speaks(export.config):
            return SPEAKING
        return VISION_LANGUAGE if LANGUAGE_IR in names else TEXT
    if names != [MAIN_IR] or export.gguf:
        return TEXT
    with export.xml.open("rb") as file:  # The inputs come first, and reading a large model takes long.
        if b'"beam_idx"' in file.read(1 << 13) and not has_documents:
            return TEXT
    import openvino as ov

    try:
        model = ov.Core().read_model(export.xml)
    except RuntimeError:
        return TEXT  # Whoever reads it next says what is wrong.
    if not any("input_ids" in port.get_names() for port in model.inputs):
        return TEXT
    logits = next((port for port in model.outputs if "logits" in port.get_names()), None)
    if logits is None:
        return EMBEDDING
    return RERANK if has_documents or logits.get_partial_shape().rank == 2 else TEXT


def speaks(config: Mapping[str, Any]) -> bool:
    """Whether a model's config is SpeechT5's for speaking, as GenAI tells that."""
    return "SpeechT5ForTextToSpeech" in (config.get("architectures") or ())


def refuse_settings(model: str, properties: Iterable[str]) -> None:
    """Refuse the properties of the pipelines that embed and rank, for a model of another."""
    if own := [key for key in properties if key in (*EMBEDDING_SETTINGS, *INSTRUCTIONS)]:
        raise OvdebugError(f"{own[0]} is for a model that embeds or ranks, and {model} does neither. Leave it out.")
