format_version: 1
name: analyst
model:
  provider: openai
  name: mock
  base_url: ${SAMPLE_URL}
  temperature: 0.2
  max_tokens: 500
  context_window: 32000
  retry_delays: []
  extra_body: {seed: 7}
  prices: {input: 1, output: 2}
system_prompt_file: prompt.md
sandbox: {profile: ../profiles/small.toml, timeout: 90}
tools: [tools.py:rate]
skills: [skills]
budget: {tokens: 100000, tool_calls: 50}
defaults: {max_turns: 12}
sub_agents:
  - {name: checker, description: Checks a sum., sandbox_mode: fork}
  - {file: writer.json, description: Writes a note.}
