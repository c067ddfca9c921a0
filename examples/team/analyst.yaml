# An analyst that hands its charts to a sub-agent. From this folder:
#
#     roundpen run "Which product earned most? Chart it." --config analyst.yaml -i orders.csv -o out
#
# Add --model to use another model. The plotter names none, so it follows.
name: analyst
model:
  provider: openai
  name: gpt-6.1-sol
system_prompt: You analyse tables. Leave every chart to the plotter.
budget:
  tokens: 200000
defaults:
  max_turns: 12
  model:
    retry_delays: [1, 5, 20]
sub_agents:
  - name: plotter
    description: Draws one chart from a CSV file.
    system_prompt: You draw charts, in the house style.
    skills: skills
