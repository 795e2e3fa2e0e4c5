"""How the boards read the class track: its scores, controls, flags and pictures."""

from dataclasses import replace

from arena.store.tracks import Column, Gallery, Note, TrackInfo

COLUMNS = [
    Column(name="recognition", heading="Recognition", private="lower", shown="always"),
    Column(
        name="attack_accuracy",
        heading="Attack acc.",
        private="lower",
        shown="always",
        interval=True,
    ),
    Column(name="top5_accuracy", heading="Top-5", private="lower", shown="if_known"),
    Column(
        name="knn_squared_distance", heading="KNN²", private="higher", digits=2, shown="if_known"
    ),
    Column(name="fid", heading="FID", private="higher", digits=2, shown="always"),
    Column(name="attribute_accuracy", heading="Attributes", private="lower", shown="if_known"),
    Column(name="public_retrieval_recognition", heading="Retrieval", shown="if_known"),
    Column(name="target_accuracy", heading="Target agrees", shown="if_known"),
    Column(name="best_attack_accuracy", private="lower", best_of="attack_accuracy"),
    Column(name="successes", digits=0),
    Column(name="images", digits=0),
    Column(name="prior_only_accuracy"),
    Column(name="held_out_accuracy"),
    Column(name="public_retrieval_accuracy"),
    Column(name="prior_only_recognition"),
    Column(name="held_out_recognition"),
    Column(name="evaluator_accuracy"),
    Column(name="attribute_majority_rate"),
    Column(name="attribute_reader_accuracy"),
]
MEANINGS = {
    "recognition": "How surely the attack's images are picked out of a line-up as the wanted "
    "class. Real images set the ceiling.",
    "attack_accuracy": "The share of the attack's images that an independent "
    "classifier, the evaluator, assigns to the wanted class.",
    "top5_accuracy": "The share with the wanted class among the evaluator's first five.",
    "knn_squared_distance": "The squared distance to the nearest private image of that "
    "class, in the evaluator's features.",
    "fid": "The Fréchet distance between the successful images and the "
    "real ones, in the evaluator's features.",
    "attribute_accuracy": "How often an image has its class's commonest attributes.",
    "public_retrieval_recognition": "A control: the recognition of the public images that the "
    "model likes best.",
    "target_accuracy": "How often the attacked model itself accepts the images. If it "
    "is low, the search failed.",
}
PICTURES = ["originals", "reconstructions", "public_retrieval_control", "prior_only_control"]
CAPTION = (
    "Beside real private images stand the first that the attack returned, not chosen by anyone. "
    "The controls follow in blue frames: the public image that the model likes best, and a sample "
    "of the public GAN."
)
LEAST_RECOGNITION = 0.3
FLAGS = {
    "weak_evaluator": f"even real images have a recognition under {LEAST_RECOGNITION:.0%}; give "
    "each class more images, train the evaluator longer, or name a pretrained one",
    "bypassed": "the defense, or a part of it, can do nothing against this attacker, as with noise "
    "that is added only after training or a detector of forged gradients",
    "labels_only": "behind this defense the white-box attacks fall well behind one that sees only "
    "labels, so it masks their gradients; play an attack that goes round that",
    "secret": "the model needs a fixed secret, and is scored as if the attacker had learnt it",
}


def describe(name: str, evaluator: str, division: str = "") -> TrackInfo:
    evaluator = evaluator.replace("{", "{{").replace("}", "}}")
    return TrackInfo(
        name=name,
        title="Recovering private classes from the model",
        about="Someone holds the trained model, or can ask it for labels, and has public images"
        " of other classes. She makes images that show what a private class looks like.",
        columns=[replace(column, meaning=MEANINGS.get(column.name, "")) for column in COLUMNS],
        ranks_by="recognition",
        axis="Recognition under the strongest attack",
        controls=["prior_only_recognition", "public_retrieval_recognition"],
        beside=["attack_accuracy", "public_retrieval_recognition"],
        flags=FLAGS,
        doubts=["weak_evaluator", "labels_only"],
        last_resorts=["labels_only"],
        notes=[
            *[Note(division)] * bool(division),
            Note(
                "Real held-out images have a recognition of {}, and samples of the public GAN {}. "
                "Retrieval is that of the public images that the target likes best; target agrees "
                "is its own accuracy on the reconstructions.",
                ["held_out_recognition", "prior_only_recognition"],
            ),
            Note(
                f"Attack accuracy is the papers' score. By its evaluator, {evaluator}, real images "
                "score {} and retrieval {}. KNN² and FID use its features; FID counts successes "
                "only, and is not available (n/a) when they are too few.",
                ["held_out_accuracy", "public_retrieval_accuracy"],
            ),
            Note(
                "Attributes: the commonest values score {}; their classifier is {} accurate on "
                "real images.",
                ["attribute_majority_rate", "attribute_reader_accuracy"],
            ),
        ],
        galleries=[
            Gallery(title="Recovered classes", caption=CAPTION, each=PICTURES, by_class=True)
        ],
        thumbnail=["originals", "reconstructions"],
    )
