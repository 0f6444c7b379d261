from llmhelper.cli import main

main()
