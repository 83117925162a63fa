"""The built-in minimal pairs: facts, two-hop questions and arithmetic. Templates and facts are model-written.

Neighbours in a table form a pair, no prompt is used twice, and a country or a sum stays in one split.
The changed word never comes first, where a model without a start token keeps its attention sink.
The wording was chosen on SmolLM2's answers to the calibration and validation pairs.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from rlt.engine.pairs import SPLIT_CYCLE, Pair

# Country, capital, main language, another city. "-" marks a fact with no one plain answer.
COUNTRIES = """
France Paris French Lyon | Italy Rome Italian Milan | Germany Berlin German Munich
Spain Madrid Spanish Barcelona | Japan Tokyo Japanese Osaka | Russia Moscow Russian Kazan
China Beijing - Shanghai | Egypt Cairo Arabic Alexandria | Greece Athens Greek Thessaloniki
Poland Warsaw Polish Krakow | Portugal Lisbon Portuguese Porto | Austria Vienna German Salzburg
England London English Manchester | Turkey Ankara Turkish Istanbul | Canada Ottawa - Toronto
Australia Canberra English Sydney | Norway Oslo Norwegian Bergen | Sweden Stockholm Swedish Gothenburg
Denmark Copenhagen Danish Aarhus | Finland Helsinki Finnish Tampere | Ireland Dublin - Cork
Scotland Edinburgh - Glasgow | Hungary Budapest Hungarian Debrecen | Romania Bucharest Romanian Cluj
Iran Tehran Persian Isfahan | Iraq Baghdad Arabic Mosul | Cuba Havana Spanish Matanzas
Thailand Bangkok Thai Phuket | Peru Lima Spanish Cusco | Vietnam Hanoi Vietnamese Haiphong
Belgium Brussels - Antwerp | Switzerland Bern - Zurich | Pakistan Islamabad - Karachi
Syria Damascus Arabic Aleppo | Kenya Nairobi - Mombasa | Nigeria Abuja - Lagos
Chile Santiago Spanish Valparaiso | Lebanon Beirut Arabic Sidon | Afghanistan Kabul - Kandahar
Nepal Kathmandu Nepali Pokhara | Bulgaria Sofia Bulgarian Varna | Serbia Belgrade Serbian Nis
Venezuela Caracas Spanish Maracaibo | Morocco Rabat Arabic Casablanca | Ghana Accra - Kumasi
Uganda Kampala - Entebbe | Bangladesh Dhaka Bengali Chittagong | Croatia Zagreb Croatian Dubrovnik
"""
COUNTRY_TEMPLATES = [  # kind, prompt, answer
    ("facts", "The capital of {country} is the city of", "{capital}"),
    ("facts", "Country: {country}. Capital:", "{capital}"),
    ("facts", "The official language of {country} is", "{language}"),
    ("two_hop", "The capital of the country containing {city} is the city of", "{capital}"),
    ("two_hop", "In the country governed from {capital}, people speak", "{language}"),
    ("two_hop", 'The first letter of the capital of {country} is "', "{capital[0]}"),
]

# State, capital.
STATES = """
Texas Austin | California Sacramento | Florida Tallahassee | Ohio Columbus | Colorado Denver | Arizona Phoenix
Massachusetts Boston | Hawaii Honolulu | Tennessee Nashville | Virginia Richmond | Oregon Salem
Michigan Lansing | Wisconsin Madison | Illinois Springfield | Nebraska Lincoln | Indiana Indianapolis
Alabama Montgomery | Mississippi Jackson | Idaho Boise | Alaska Juneau | Maine Augusta | Kansas Topeka
Maryland Annapolis | Connecticut Hartford
"""

# Element, symbol.
ELEMENTS = """
gold Au | silver Ag | iron Fe | copper Cu | oxygen O | hydrogen H | carbon C | nitrogen N | sodium Na
potassium K | calcium Ca | magnesium Mg | zinc Zn | lead Pb | helium He | sulfur S | mercury Hg | nickel Ni
chlorine Cl | lithium Li | uranium U | aluminum Al | silicon Si | phosphorus P
"""

# Word, opposite.
OPPOSITES = """
hot cold | up down | good bad | black white | fast slow | rich poor | strong weak | high low | wet dry
long short | early late | full empty | north south | east west | true false | love hate | day night
left right | happy sad | light dark | thick thin | inside outside | first last | before after
"""
OPPOSITE_TEMPLATES = [
    ("facts", 'The opposite of "{word}" is "', "{opposite}"),
    ("two_hop", 'The opposite of "{word}" begins with the letter "', "{opposite[0]}"),
]


def template_pairs() -> list[Pair]:
    groups = [
        *_from_table(COUNTRIES, "country capital language city", COUNTRY_TEMPLATES),
        *_from_table(STATES, "state capital", [("facts", "State: {state}. Capital:", "{capital}")]),
        *_from_table(ELEMENTS, "element symbol", [("facts", "The chemical symbol for {element} is", "{symbol}")]),
        *_from_table(OPPOSITES, "word opposite", OPPOSITE_TEMPLATES),
        *_arithmetic(),
    ]
    # A stride coprime to the cycle spreads the best-known facts, which come first, over the splits.
    return [
        replace(pair, split=SPLIT_CYCLE[3 * (i + 1) % len(SPLIT_CYCLE)], group=f"templates {i}")
        for i, group in enumerate(groups)
        for pair in group
    ]


def _from_table(table: str, columns: str, templates: list[tuple[str, str, str]]) -> Iterator[list[Pair]]:
    entries = table.strip().replace("\n", "|").split("|")
    rows = [dict(zip(columns.split(), entry.split(), strict=True)) for entry in entries]
    for first, second in zip(rows[::2], rows[1::2], strict=True):
        group = []
        for kind, prompt, answer in templates:
            ours, theirs = answer.format(**first), answer.format(**second)
            if ours != theirs and "-" not in (ours, theirs):
                group.append(Pair(prompt.format(**first), ours, prompt.format(**second), theirs, kind))
        yield group


def _arithmetic() -> Iterator[list[Pair]]:
    """The donor's first operand is one larger."""
    for a, b in product((2, 4, 6, 8), range(2, 10)):
        sums = [  # the text, its first operand, its answer, and how much larger the donor's answer is
            (f"Sum: {{}} + {b} =", a, a + b, 1),
            (f"So {{}} times {b} equals", a, a * b, b),
            (f"So {{}} - {b} =", 10 + a, 10 + a - b, 1),
            (f"So {{}} plus {b} equals", 20 + a, 20 + a + b, 1),
        ]
        yield [
            Pair(text.format(first), str(answer), text.format(first + 1), str(answer + rise), "arithmetic")
            for text, first, answer, rise in sums
        ]
