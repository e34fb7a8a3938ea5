"""On-policy DPO: each update prefers the model's own right answers to its own wrong ones."""

import catto_jax as catto

ROUNDS = 8
QUESTIONS = [
    {"question": f"What is {a} + {b}? Reply with the number alone.", "answer": str(a + b)}
    for a in range(1, 4)
    for b in range(1, 4)
]


def pairs_from(answers):
    """One pair for each question that got both a right and a wrong sample."""
    pairs = []
    for question, answer in zip(QUESTIONS, answers, strict=True):
        right = [sample["text"] for sample in answer["samples"] if sample["correct"]]
        wrong = [sample["text"] for sample in answer["samples"] if not sample["correct"]]
        if right and wrong:
            pairs.append({"prompt": question["question"], "chosen": right[0], "rejected": wrong[0]})
    return pairs


model = catto.load("HuggingFaceTB/SmolLM2-135M-Instruct")
trainer = catto.Trainer(
    model, calibration="none", as_chat=True, lora_rank=8, learning_rate=2e-4, max_length=80
)
for number in range(ROUNDS):
    answers = catto.generate(
        trainer.model, QUESTIONS, num_samples=8, max_new_tokens=12, seed=number
    )
    report = f"Round {number + 1}: {answers.summary['accuracy_of']['one_sample']:.0%} right"
    if pairs := pairs_from(answers):
        report += f", loss {trainer.step(pairs)['loss']:.3f} on {len(pairs)} pairs"
    print(report)
trainer.save("runs/on_policy")
