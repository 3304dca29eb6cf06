"""Short prompts to train a draft head on: python -m benchmarks.head_prompts [COUNT] > prompts.jsonl"""

import json
import random
import sys

WORDS = {
    "topic": "photosynthesis, inflation, the Roman Empire, black holes, vaccines, climate change, democracy, "
    "machine learning, the water cycle, jazz, volcanoes, the printing press, DNA, supply and demand, sleep, "
    "the Cold War, electric cars, ancient Egypt, encryption, ocean currents, meditation, the Renaissance, "
    "solar power, human memory, the stock market, earthquakes, social media, evolution, remote work, chess, "
    "the Olympic Games, antibiotics, modern art, public transport, the internet, Buddhism, gravity, football",
    "person": "a teacher, a pirate, a doctor, a detective, an astronaut, a farmer, a new manager, a child, "
    "a chef, a robot, a journalist, an old sailor, a student, a scientist, a musician, a shop owner",
    "place": "Japan, Brazil, Paris, Kenya, New York, India, Iceland, Australia, Mexico, Canada, Italy, "
    "China, London, California, Germany, Russia, Spain, Texas",
    "goal": "learn a language, save money, run a marathon, start a business, bake bread, find a job, "
    "grow tomatoes, speak in public, buy a house, train a dog, write a novel, reduce stress, plan a wedding",
    "task": "reverses a string, merges two sorted lists, checks whether a number is prime, counts words in a "
    "file, finds the depth of a binary tree, removes duplicates, computes a factorial, parses a date, "
    "sorts records by age, does a binary search, multiplies two matrices, validates an email address",
    "language": "Python, Python, JavaScript, C++, Java",
    "thing": "apples, books, tickets, pencils, eggs, chairs, cookies, stamps, bottles, shirts, cards, toys",
    "name": "Anna, Ben, Carlos, Dana, Emil, Fatima, George, Hana, John, Mary, Tom, Lisa",
    "work": "a short story, a poem, a blog post, an email, a speech, a news report, a review, a play",
    "subject": "Der Minister, Die Polizei, Unsere Stadt, Das Unternehmen, Meine Schwester, Die Regierung",
    "deed": "hat am Montag einen neuen Plan vorgestellt, will im nächsten Jahr mehr Geld ausgeben, sucht "
    "seit Wochen nach einer Lösung, konnte die Frage nicht beantworten, rechnet mit steigenden Preisen",
}
TEMPLATES = (
    "Explain {topic} to {person}.",
    "What are the main facts about {topic}, and why do they matter in {place}?",
    "Compare {topic} with {topic2}.",
    "Who were the most important people in the history of {topic}?",
    "What are the arguments for and against teaching {topic} in schools?",
    "Write {work} about {person} in {place}.",
    "Write {work} about {topic}.",
    "Pretend that you are {person}. What do you think about {topic}?",
    "I am {person} and want to {goal}. What should I do?",
    "Give me {small} tips on how to {goal}.",
    "when did {topic} first become known in {place}",
    "what is {place} best known for",
    "Plan a {small}-day trip to {place} for {person}.",
    "Write a {language} function that {task}, and explain it.",
    "{name} has {large} {thing} and gives {small} to each of {small2} friends. How many are left?",
    "{thing} cost ${small} each. {name} buys {large}, and {name2} buys twice as many. What do both pay?",
    "{name} works {small} hours a day for {small2} days at ${large} an hour. How much is that after 10% tax?",
    "Solve {small}x + {small2} = {large}, step by step.",
    "Translate German to English: {subject} {deed}.",
    "Summarize: {name}, {person} from {place}, told reporters on Monday that {large} people had joined a "
    "campaign about {topic}. Officials said that the {small}-year effort would help families {goal}.",
)


def prompts(count: int, seed: int = 0) -> list[str]:
    """Up to `count` different prompts."""
    rng, made = random.Random(seed), []
    for _ in range(count):
        words = {
            kind + n: rng.choice(options.split(", ")) for kind, options in WORDS.items() for n in ("", "2")
        }
        numbers = {"small": rng.randint(2, 9), "small2": rng.randint(2, 9), "large": rng.randint(82, 240)}
        made.append(rng.choice(TEMPLATES).format(**words, **numbers))
    return list(dict.fromkeys(made))


if __name__ == "__main__":
    for prompt in prompts(int(sys.argv[1]) if len(sys.argv) > 1 else 800):
        print(json.dumps({"src": prompt}))
