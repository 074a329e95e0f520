from evalfleet.producer.cli.main import main

main()
