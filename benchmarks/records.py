"""Seeded texts to extract flat records from, each with its schema. Names are random syllables."""

import json
import random

STRING, INTEGER, NUMBER, BOOLEAN = ({"type": kind} for kind in ("string", "integer", "number", "boolean"))
_SYLLABLES = (
    "al",
    "ber",
    "ca",
    "dor",
    "el",
    "fin",
    "ga",
    "han",
    "is",
    "lo",
    "mar",
    "ne",
    "or",
    "ri",
    "sa",
    "ton",
)


def _word(rng):
    return "".join(rng.choices(_SYLLABLES, k=rng.randint(2, 3))).title()


def _one_of(listed, is_closed=False):
    values = listed.split(", ")
    return STRING | ({"enum": values} if is_closed else {}), lambda rng: rng.choice(values)


def _between(least, most, is_bounded=False):
    return INTEGER | ({"minimum": least, "maximum": most} if is_bounded else {}), lambda rng: rng.randint(
        least, most
    )


def _date(rng):
    return f"20{rng.randint(10, 26)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"


def _truth(rng):
    return rng.choice(["is", "is not"])


# Each field's sentence, its schema, and a way to draw its value.
FIELDS = {
    "name": ("The customer is {}.", STRING, lambda rng: f"{_word(rng)} {_word(rng)}"),
    "company": (
        "They work for {}.",
        STRING,
        lambda rng: f"{_word(rng)} {rng.choice(['Ltd', 'Labs', 'Foods'])}",
    ),
    "email": ("Write to {} with questions.", STRING, lambda rng: f"{_word(rng).lower()}@example.org"),
    "street": ("Deliveries go to {}.", STRING, lambda rng: f"{rng.randint(1, 300)} {_word(rng)} Road"),
    "city": (
        "Their home is in {}.",
        *_one_of("Lisbon, Nairobi, Osaka, Buenos Aires, Leeds, Perth, Quebec City"),
    ),
    "job_title": (
        "Their job is {}.",
        *_one_of("data engineer, head nurse, pastry chef, bus driver, tax adviser"),
    ),
    "product": (
        "They ordered a {}.",
        *_one_of("standing desk, road bike, coffee grinder, rain jacket, floor lamp"),
    ),
    "complaint": (
        "They say that {}.",
        *_one_of("the box arrived wet, two screws were missing, it was a week late"),
    ),
    "color": ("The color is {}.", *_one_of("red, dark green, black, light blue", True)),
    "status": ("The order is {}.", *_one_of("pending, shipped, delivered, cancelled", True)),
    "priority": ("Its priority is {}.", *_one_of("low, medium, high", True)),
    "currency": ("They pay in {}.", *_one_of("EUR, USD, JPY, GBP", True)),
    "age": ("They are {} years old.", *_between(18, 90)),
    "quantity": ("The quantity is {}.", *_between(1, 40)),
    "rating": ("They gave {} stars out of five.", *_between(1, 5, True)),
    "customer_since": ("They have been a customer since {}.", *_between(1995, 2026, True)),
    "price": ("The price is {}.", NUMBER, lambda rng: round(rng.uniform(5, 900), 2)),
    "weight_kg": ("The parcel weighs {} kg.", NUMBER, lambda rng: round(rng.uniform(1, 30), 1)),
    "order_date": ("It was ordered on {}.", STRING | {"format": "date"}, _date),
    "order_id": (
        "The order id is {}.",
        STRING | {"pattern": "^[A-Z]{2}-[0-9]{4}$"},
        lambda rng: f"QX-{rng.randint(1000, 9999)}",
    ),
    "phone": ("Their phone is {}.", STRING | {"maxLength": 20}, lambda rng: f"555-01{rng.randint(10, 99)}"),
    "is_paid": ("The bill {} paid.", BOOLEAN, _truth),
    "is_gift": ("It {} a gift.", BOOLEAN, _truth),
}


def extractions(schemas, texts_each, seed):
    """Prompts with their schemas. Each schema has its turn before any has another."""
    rng = random.Random(seed)
    kinds = [rng.sample(sorted(FIELDS), rng.randint(6, 10)) for _ in range(schemas)]
    for _ in range(texts_each):
        for names in kinds:
            sentences = [
                FIELDS[name][0].format(FIELDS[name][2](rng)) for name in rng.sample(names, len(names))
            ]
            properties = {name: FIELDS[name][1] for name in names}
            schema = {
                "type": "object",
                "properties": properties,
                "required": names,
                "additionalProperties": False,
            }
            yield f"Extract {json.dumps(names)} from this text, as JSON.\n\n{' '.join(sentences)}", schema
