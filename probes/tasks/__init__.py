"""Each task is one entry: the model's head, how its outputs become answers, what its labels are, and its metrics.

Which items a model reads follows from its inputs, and ``processors`` asks its own processor how.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Callable, Literal, NamedTuple

from probes.tasks import heads, labels, metrics
from probes.tasks.metrics import Metric


class Task(NamedTuple):
    #: transformers' class that loads a model for it, and the endings of the names of the classes that have its head.
    auto_class: str
    class_endings: tuple[str, ...]
    #: The method of ``prediction.decoding.Decoder`` that gives its answers. Without one, a result has no ``predict``.
    decoder: str = ""
    #: Reads that method's settings from the model's files.
    head: Callable[[heads.Source], dict[str, Any]] = heads.nothing
    #: Turns the user's labels into what an answer is compared with.
    targets: labels.Reader = labels.unused
    #: ``--max-drop`` holds a result to the first that can be measured.
    metrics: tuple[Metric, ...] = ()
    #: The two texts of a pair go into the model as one row, or as two. Empty if it takes none.
    pairs: Literal["", "joined", "apart"] = "joined"
    #: Its answers point into the item, so arrays alone give none.
    needs_items: bool = False


def _classification(auto_class: str, *endings: str) -> Task:
    scores = metrics.ACCURACY, metrics.CHANGED_PREDICTIONS
    return Task(auto_class, endings, "class_scores", heads.classes, labels.classes, scores)


EMBEDDING = "feature-extraction"
RANKING = "text-ranking"
CLASSIFICATION = "classification"
MULTI_LABEL = "multi-label-classification"
REGRESSION = "regression"
DETECTION = "object-detection"
SPEECH = "automatic-speech-recognition"
TASKS = {
    EMBEDDING: Task(
        "AutoModel",
        (),
        "embeddings",
        heads.pooling,
        labels.numbers_or_names,
        (metrics.SPEARMAN, metrics.NEIGHBOUR_ACCURACY, metrics.NEIGHBOURS_KEPT, metrics.COSINE),
        pairs="apart",
    ),
    "text-classification": _classification("AutoModelForSequenceClassification", "ForSequenceClassification"),
    RANKING: Task(
        "AutoModelForSequenceClassification",
        (),
        "relevance",
        heads.relevance,
        labels.numbers,
        (metrics.NDCG, metrics.AUC, metrics.RANK_AGREEMENT),
    ),
    "token-classification": Task(
        "AutoModelForTokenClassification",
        ("ForTokenClassification",),
        "entities",
        heads.tags,
        labels.entities,
        (metrics.ENTITY_F1, metrics.MATCHED_ENTITIES),
        pairs="",
        needs_items=True,
    ),
    "image-classification": _classification("AutoModelForImageClassification", "ForImageClassification"),
    "audio-classification": _classification("AutoModelForAudioClassification", "ForAudioClassification"),
    CLASSIFICATION: _classification(""),
    MULTI_LABEL: Task(
        "", (), "class_scores", heads.classes, labels.class_sets, (metrics.SET_ACCURACY, metrics.CHANGED_SETS)
    ),
    REGRESSION: Task("", (), "rows", heads.nothing, labels.numbers),
    DETECTION: Task(
        "AutoModelForObjectDetection",
        ("ForObjectDetection",),
        "boxes",
        heads.detection,
        labels.class_names,
        (metrics.MATCHED_BOXES, metrics.LABEL_RECALL),
    ),
    SPEECH: Task(
        "AutoModelForSpeechSeq2Seq",
        ("ForCTC",),
        "transcripts",
        heads.alphabet,
        labels.transcripts,
        (metrics.WORD_ERROR_RATE, metrics.CHANGED_WORDS),
    ),
    "fill-mask": Task("AutoModelForMaskedLM", ("ForMaskedLM",)),
    "question-answering": Task("AutoModelForQuestionAnswering", ("ForQuestionAnswering",)),
    "text-generation": Task("AutoModelForCausalLM", ("ForCausalLM", "LMHeadModel"), pairs=""),
    "text2text-generation": Task("AutoModelForSeq2SeqLM", ("ForConditionalGeneration",), pairs=""),
    "semantic-segmentation": Task("AutoModelForSemanticSegmentation", ("ForSemanticSegmentation",)),
    "depth-estimation": Task("AutoModelForDepthEstimation", ("ForDepthEstimation",)),
}
#: A model for one of these may generate text.
GENERATING = ("text-generation", "text2text-generation", SPEECH)
#: For a model that does not say what its outputs mean. Its labels are read as classes, in case it has such.
UNKNOWN = Task("", (), "rows", heads.nothing, labels.classes)


def task_named(name: str) -> Task:
    return TASKS.get(name, UNKNOWN)


def task_of_class(name: str) -> str:
    """A class with no head gives features."""
    found = (task for task, entry in TASKS.items() if name.endswith(entry.class_endings))
    return next(found, "" if "For" in name or not name else EMBEDDING)


def is_timm_classifier(config: Mapping[str, Any]) -> bool:
    return "architecture" in config and bool(config.get("num_classes"))


def task_of_files(source: heads.Source) -> str:
    """For a file that was exported from the model whose config lies beside it."""
    if source.file("modules.json") and source.config.get("id2label", {}).keys() != {"0"}:
        return EMBEDDING
    own = (source.config.get("architectures") or [""])[0]
    return "image-classification" if not own and is_timm_classifier(source.config) else task_of_class(own)


def narrowed(task: str, source: heads.Source) -> str:
    """A classifier's head also serves for ranking, for several labels at once, and for regression."""
    problem = source.config.get("problem_type")
    if task_named(task).head is not heads.classes:
        return task
    if task == "text-classification" and len(source.labels) == 1:
        return RANKING
    return {"multi_label_classification": MULTI_LABEL, "regression": REGRESSION}.get(problem or "", task)
