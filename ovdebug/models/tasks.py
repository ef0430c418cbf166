"""What to export a model for, told from its config. optimum-intel can tell that only by asking Hugging Face."""

from typing import Any

from ovdebug.errors import OvdebugError

RANKING, TEXT_GENERATION = "text-classification", "text-generation-with-past"
_EMBEDDING = "feature-extraction"
# By the end of the name of the model's class. The first that fits counts.
_BY_CLASS = {
    "ForCausalLM": TEXT_GENERATION,
    "LMHeadModel": TEXT_GENERATION,
    "WhisperForConditionalGeneration": "automatic-speech-recognition-with-past",
    "ForCTC": "automatic-speech-recognition",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForMaskedLM": "fill-mask",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "VisionEncoderDecoderModel": "image-to-text-with-past",
    "Model": _EMBEDDING,
}


def ranks(config: dict[str, Any]) -> bool:
    return any(str(name).endswith("ForSequenceClassification") for name in config.get("architectures") or ())


def task_of(model_id: str, config: dict[str, Any], embeds: bool) -> str:
    """Return the exporter's name for a task. sentence-transformers `embeds` with a model of any class."""
    if "_diffusers_version" in config:
        pipeline = str(config.get("_class_name"))
        return "inpainting" if "Inpaint" in pipeline else "image-to-image" if "Img2Img" in pipeline else "text-to-image"
    if ranks(config):
        return RANKING
    if embeds:
        return _EMBEDDING
    name = str(next(iter(config.get("architectures") or ()), ""))
    if name.endswith(("ForConditionalGeneration", "ForCausalLM")) and "vision_config" in config:
        return "image-text-to-text"
    if task := next((task for ending, task in _BY_CLASS.items() if name.endswith(ending)), None):
        return task
    if name.endswith("ForConditionalGeneration") and config.get("is_encoder_decoder"):
        return "text2text-generation-with-past"
    raise OvdebugError(
        f"Hugging Face cannot be asked what {model_id} is for, and its config.json does not tell. Go online, or "
        f"export it with `optimum-cli export openvino --model {model_id} --task TASK FOLDER`, and give the folder."
    )
