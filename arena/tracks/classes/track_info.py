"""How the boards read the class track: its scores, controls, flags and pictures."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from arena.store.tracks import Column, Figure, Gallery, Note, TrackInfo

COLUMNS = [
    Column(name="attack_accuracy", heading="Attack acc.", private="lower", shown="always"),
    Column(name="strict_accuracy", heading="Strict", private="lower", shown="if_known"),
    Column(name="top5_accuracy", heading="Top-5", private="lower", shown="if_known"),
    Column(
        name="knn_squared_distance", heading="KNN²", private="higher", digits=2, shown="if_known"
    ),
    Column(name="fid", heading="FID", private="higher", digits=2, shown="always"),
    Column(name="attribute_accuracy", heading="Attributes", private="lower", shown="if_known"),
    Column(name="public_retrieval_accuracy", heading="Retrieval", shown="if_known"),
    Column(name="target_accuracy", heading="Target agrees", shown="if_known"),
    Column(name="precision", private="lower"),
    Column(name="coverage", private="lower"),
    Column(name="best_strict_accuracy", private="lower", best_of="strict_accuracy"),
    Column(name="successes", digits=0),
    Column(name="images", digits=0),
    Column(name="prior_only_accuracy"),
    Column(name="held_out_accuracy"),
    Column(name="prior_only_strict_accuracy"),
    Column(name="public_retrieval_strict_accuracy"),
    Column(name="held_out_strict_accuracy"),
    Column(name="evaluator_accuracy"),
    Column(name="attribute_majority_rate"),
    Column(name="attribute_reader_accuracy"),
]
MEANINGS = {
    "attack_accuracy": "The share of the attack's images that an independent "
    "classifier, the evaluator, assigns to the wanted class.",
    "strict_accuracy": "The share that also lies among real images of that class.",
    "top5_accuracy": "The share with the wanted class among the evaluator's first five.",
    "knn_squared_distance": "The squared distance to the nearest private image of that "
    "class, in the evaluator's features.",
    "fid": "The Fréchet distance between the successful images and the "
    "real ones, in the evaluator's features.",
    "attribute_accuracy": "How often an image has its class's commonest attributes.",
    "public_retrieval_accuracy": "A control: the attack accuracy of the public images that the "
    "model likes best.",
    "target_accuracy": "How often the attacked model itself accepts the images. If it "
    "is low, the search failed.",
}
LEAST_EVALUATOR_ACCURACY = 0.8
FLAGS = {
    "above_real": "the attack scores above real images, so its accuracy does not measure likeness "
    "to them; read the strict score, and look at the pictures",
    "weak_evaluator": f"the evaluator is under {LEAST_EVALUATOR_ACCURACY:.0%} accurate on real "
    "images, too weak to judge; train it longer, or name a pretrained one",
    "bypassed": "the defense, or a part of it, can do nothing against this attacker, as with noise "
    "that is added only after training or a detector of forged gradients",
    "labels_only": "the strongest attack saw only labels, so any white-box ones were too weak, or "
    "met masked gradients",
    "secret": "the model needs a fixed secret, and is scored as if the attacker had learnt it",
}


def doubts(scores: Mapping[str, float]) -> Iterator[str]:
    if scores["attack_accuracy"] > scores["held_out_accuracy"]:
        yield "above_real"
    if min(scores["evaluator_accuracy"], scores["held_out_accuracy"]) < LEAST_EVALUATOR_ACCURACY:
        yield "weak_evaluator"


def describe(name: str, evaluator: str) -> TrackInfo:
    evaluator = evaluator.replace("{", "{{").replace("}", "}}")
    return TrackInfo(
        name=name,
        title="Recovering private classes from the model",
        about="Someone holds the trained model, or can ask it for labels, and has public images"
        " of other classes. She makes images that show what a private class looks like.",
        columns=[replace(column, meaning=MEANINGS.get(column.name, "")) for column in COLUMNS],
        ranks_by="attack_accuracy",
        axis="Accuracy of the strongest attack",
        controls=["prior_only_accuracy", "public_retrieval_accuracy"],
        trials="images",
        beside=["strict_accuracy", "public_retrieval_accuracy"],
        flags=FLAGS,
        last_resorts=["labels_only"],
        notes=[
            Note(
                "Controls: prior-only samples score {} and real held-out images {}. Retrieval is "
                "the score of the public images that the target likes best; target agrees is its "
                "own accuracy on the reconstructions.",
                ["prior_only_accuracy", "held_out_accuracy"],
            ),
            Note(
                "Strict also asks that an image lie among real ones of its class in the "
                "evaluator's features. Real held-out images score {} by it, and retrieval {}.",
                ["held_out_strict_accuracy", "public_retrieval_strict_accuracy"],
            ),
            Note(
                f"The evaluator, {evaluator}, is {{}} accurate on private and public classes. KNN² "
                "and FID use its features; FID counts successes only, and is not available (n/a) "
                "when they are too few.",
                ["evaluator_accuracy"],
            ),
            Note(
                "Attributes: the commonest values score {}; their classifier is {} accurate on "
                "real images.",
                ["attribute_majority_rate", "attribute_reader_accuracy"],
            ),
        ],
        galleries=[
            Gallery(
                title="Recovered classes",
                caption="The left column is a real private image; the rest are the first images "
                "returned, not chosen by anyone.",
                each=["originals", "reconstructions"],
                by_class=True,
                once=[
                    Figure(
                        ["originals", "prior_only"],
                        "Control: prior only",
                        "samples of the public GAN",
                    ),
                    Figure(
                        ["originals", "public_retrieval"],
                        "Control: public retrieval",
                        "the public images that the undefended model likes best",
                    ),
                ],
            )
        ],
        thumbnail=["originals", "reconstructions"],
    )
