from snn_torch.cli.train import main

if __name__ == "__main__":
    main()
