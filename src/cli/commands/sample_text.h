#pragma once

#include <string_view>

namespace nibble {

// What `compare` scores by default: explanation, narrative, instructions, code and arithmetic, written for the purpose.
inline constexpr std::string_view kSampleText = R"(How a river shapes its valley

A river does most of its work in a few days of each year. For the rest of the time it runs clear and low, and moves
little more than a fine silt. Then the snow melts in the hills, or a storm sits over them for a night, and the water
rises until it can roll stones the size of a loaf. The stones grind against the bed, the bed sinks by the thickness of
a coin, and when this has happened a million times there is a gorge.

Lower down, where the slope is gentle, the river cuts sideways instead. Water runs fastest along the outside of a
bend, so the outer bank is worn away while sand settles on the inner one. The bend therefore grows, until its two ends
almost touch. One flood is then enough to break through the neck, and the old loop is left behind as a curved lake,
which slowly fills with reeds. Farmers have always valued such land, because every flood spreads new soil over it, and
they have always feared it for the same reason.

The night train

Marta reached the station with four minutes to spare, and found that the platform had been changed. She ran across the
bridge with her suitcase banging against her knee. The guard had already lifted his whistle, but he saw her, sighed,
and held the last door open.

"You are lucky that we are late," he said.

"I have been lucky all week," she answered, "and it is very tiring."

There was one other passenger in the compartment, an old man who was peeling an orange with a small knife. He offered
her half of it without a word. She ate it slowly and watched the lights of the town slide away, first the streets,
then the harbour, and at last a single lamp on a farm. She had not told her brother that she was coming. It had been
eleven years, and she did not know what she would say when he opened the door.

Making bread

Mix 500 grams of flour with 10 grams of salt and 5 grams of dry yeast. Add 350 millilitres of warm water, and stir
until no dry flour remains. Cover the bowl and leave it for about two hours, or until the dough has doubled in size.
Turn it out onto a floured table, fold the edges into the middle, and let it rest for another hour. Bake it at 230
degrees for 35 minutes. The loaf is done when it sounds hollow if you tap it on the bottom.

Searching a sorted list

Binary search finds a value in a sorted list by looking at the middle element and discarding the half that cannot
contain it. Each step halves the range, so a list of a million items needs at most twenty comparisons.

def binary_search(items, target):
    low, high = 0, len(items) - 1
    while low <= high:
        middle = (low + high) // 2
        if items[middle] == target:
            return middle
        if items[middle] < target:
            low = middle + 1
        else:
            high = middle - 1
    return -1

A problem

Question: A tank holds 240 litres. One pipe fills it at 12 litres a minute, while a leak drains 4 litres a minute. How
long does it take to fill the empty tank?

Answer: The tank gains 12 - 4 = 8 litres each minute. It needs 240 litres, so it takes 240 / 8 = 30 minutes.
)";

}  // namespace nibble
