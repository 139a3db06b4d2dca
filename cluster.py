from snn_torch.cli.cluster import main

if __name__ == "__main__":
    main()
