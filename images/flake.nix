# A Python for a profile's `nix` setting:
#
#   [profiles.pinned]
#   nix = "/path/to/emberd/images#python"
#
# `nix flake lock` here pins nixpkgs. See docs/pythons.md.
{
  description = "A Python for emberd's sandboxes";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-25.05";

  outputs =
    { nixpkgs, ... }:
    {
      packages = nixpkgs.lib.genAttrs [ "x86_64-linux" "aarch64-linux" ] (
        system:
        let
          pkgs = nixpkgs.legacyPackages.${system};
          # Wheels expect the system to have these, and Nix's loader does not look in /usr/lib.
          libraries = pkgs.lib.makeLibraryPath [
            pkgs.stdenv.cc.cc.lib
            pkgs.zlib
          ];
          # Not `python.withPackages`, whose wrapper turns off the user's site folder: that is where
          # emberd puts a profile's and a request's packages.
          python = pkgs.runCommand "emberd-python" { nativeBuildInputs = [ pkgs.makeWrapper ]; } ''
            makeWrapper ${pkgs.python312.interpreter} $out/bin/python3 \
              --prefix LD_LIBRARY_PATH : ${libraries} \
              --set-default SSL_CERT_FILE ${pkgs.cacert}/etc/ssl/certs/ca-bundle.crt
            ln -s python3 $out/bin/python
          '';
        in
        {
          inherit python;
          default = python;
        }
      );
    };
}
